"""The report: its page, its charts, the parts of a chapter, and the default chapter."""
