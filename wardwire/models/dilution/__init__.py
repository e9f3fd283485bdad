"""Troponin dilution: will this sample read over range?"""
