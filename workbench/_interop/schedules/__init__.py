"""Schedules to and from other tools' configs."""
