from constrained_gen.grammar.budget.endings import SearchedBudget

__all__ = ["SearchedBudget"]
