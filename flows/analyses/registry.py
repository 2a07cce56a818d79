"""The analyses."""

from pkgutil import resolve_name

from flows.analyses.base import AnalysisType

# By name. A run imports only the analyses that it uses.
ANALYSES = {
    "attribution": "flows.analyses.attribution.analysis:AttributionAnalysis",
    "calibration": "flows.analyses.calibration.analysis:CalibrationAnalysis",
    "caps": "flows.analyses.caps.analysis:CapsAnalysis",
    "forecast": "flows.analyses.forecast.analysis:ForecastAnalysis",
}


def load_analysis_type(name: str) -> AnalysisType:
    """Import and instantiate the analysis `name`."""
    return resolve_name(ANALYSES[name])()
