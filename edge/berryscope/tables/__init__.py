"""Spreadsheets, column names and dates as users type them."""
