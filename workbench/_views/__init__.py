"""Terminal text, figures and widgets: views over plain objects."""
