"""From a file, as people save it, to rows and their prompts."""
