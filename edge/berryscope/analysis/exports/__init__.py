"""Log records, plot totals and cluster traits in the formats of other programs."""
