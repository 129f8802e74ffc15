"""The nXYTER readout controller (ROC): its UDP protocol as a module, and its format."""
