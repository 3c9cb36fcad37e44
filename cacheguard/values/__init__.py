"""What users cache besides pages: functions, keys that they get and set, long lists, strong reads."""
