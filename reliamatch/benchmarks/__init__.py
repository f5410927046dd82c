"""Speed measurements. They write CSV files under paper_results/ and assert nothing."""
