"""Runs beside their dense model: the measurements, the plot and the page."""
