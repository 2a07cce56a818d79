"""Solves exported models without Pyomo."""

import highspy


def solve_model_file(path):
    """Return the optimal objective value of an LP or MPS file."""
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.setOptionValue("mip_rel_gap", 0.0)
    assert highs.readModel(str(path)) != highspy.HighsStatus.kError
    highspy.Highs.resetGlobalScheduler(True)
    highs.run()
    assert highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return highs.getInfo().objective_function_value
