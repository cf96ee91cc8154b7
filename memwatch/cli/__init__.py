"""One module per subcommand. Only `main` turns errors into a message and an exit status."""
