"""The backend for Lark and GBNF grammars, whose terminals llguidance would split otherwise."""
