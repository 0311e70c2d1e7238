"""The agents. Each is one module, and `registry` selects it by the value of `--vision`."""
