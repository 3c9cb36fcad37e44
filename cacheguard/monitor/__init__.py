"""What operators see: the fleet's counts, alerts, the dashboard, explain and doctor."""
