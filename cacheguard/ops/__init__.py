"""What operators use: commands, warm-up, stats, alerts, the dashboard, explain and doctor."""
