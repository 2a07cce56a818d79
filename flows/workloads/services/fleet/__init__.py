"""`hardware = "commodity"`: predictive scaling of server pools that boot in minutes, behind always-on switches."""
