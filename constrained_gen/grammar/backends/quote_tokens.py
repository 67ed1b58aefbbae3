from constrained_gen.grammar.backends.token_groups import QuoteGroups

__all__ = ["QuoteGroups"]
