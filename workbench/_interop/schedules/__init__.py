"""Converts schedules to and from other tools' configs."""
