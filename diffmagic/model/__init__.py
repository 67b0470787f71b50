"""Plain data: results, findings, paths and trees."""
