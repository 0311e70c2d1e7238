"""The `alfred-ext` command. Each command parses, calls the library and prints."""
