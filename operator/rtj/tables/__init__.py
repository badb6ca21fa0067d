"""What rtj knows of the world outside, as data that the chart's values can extend or override."""
