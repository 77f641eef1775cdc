"""Built-in studies. They reach methods by registered name."""
