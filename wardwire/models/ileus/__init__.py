"""Postoperative ileus after colorectal surgery."""
