"""Six optimization problems, each in a package with the same modules.

problem.py     the frozen input, and the solution type
model.py       the Pyomo model
heuristic.py   the fast solution, which is the model's warm start and its fallback
checker.py     `check`, which returns a solution's objective or raises; it shares no code with model or heuristic
planner.py     `solve(problem, time_limit_s=, seed=)`, which returns a `Result`, and `build_model(problem)`,
               which returns a `Formulation` for the caller to change and solve
"""
