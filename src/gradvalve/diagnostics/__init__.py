"""Looking inside: why a parameter does not learn, and where a NaN came from."""

from gradvalve.diagnostics.anomalies import detect_anomaly
from gradvalve.diagnostics.explaining import explain
from gradvalve.diagnostics.plotting import plot_flow

__all__ = ["detect_anomaly", "explain", "plot_flow"]
