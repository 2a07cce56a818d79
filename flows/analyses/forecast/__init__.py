"""`joulery forecast`: demand quantiles, with a backtest of every model."""
