"""Respiratory support in the ICU: who is at risk of ventilation, and whether HFNC or NIV would serve them better."""
