"""The bundled configs, installed as `alfred_ext.configs`."""
