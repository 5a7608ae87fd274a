"""The losses that a `learn` stage can sum, and the formulas behind them."""
