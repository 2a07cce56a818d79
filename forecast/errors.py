"""The error of the forecast package."""


class ForecastError(ValueError):
    """The data, the settings or a saved model is invalid. The message gives the cause and how to correct it."""
