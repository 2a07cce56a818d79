"""Add constraints to the workflow MILP, solve it again, and export it. The workflow is synthetic."""

from pyomo.environ import Constraint  # type: ignore[import-untyped, unused-ignore]

from optim.result import ImpossibleError
from optim.workflow import Problem, StepPower, VmType, Workflow, build_model

workflow = Workflow(["split", "left", "right"], runtime_s=[2, 12, 6], edges=[(0, 1, 0), (0, 2, 0)])
vm_types = [VmType(name="slow", watts=100), VmType(name="fast", watts=300, speed=2)]
problem = Problem(workflow, vm_types, cap=StepPower.constant(400))

formulation = build_model(problem)
model = formulation.model  # a Pyomo ConcreteModel
print(f"Unconstrained: {formulation.solve().objective:g} s")

model.left_not_fast = Constraint(expr=model.on_type["left", "fast"] == 0)
result = formulation.solve(solver="highs")
print(f"With 'left' on a slow VM: {result.objective:g} s, starts {result.solution.start_s}")
formulation.write("workflow.lp")

model.makespan_s.setub(10)
try:
    formulation.solve()
except ImpossibleError as error:
    print(f"With a deadline of 10 s as well: {error}")
