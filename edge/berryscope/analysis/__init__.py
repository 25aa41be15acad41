"""Plot totals, trait statistics, harvest status, forecast, yield, the HTML report, exports and BrAPI."""
