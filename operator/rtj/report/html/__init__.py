"""The HTML page of `rtj report`. `page.render` is the entry point, and the templates are beside it."""
