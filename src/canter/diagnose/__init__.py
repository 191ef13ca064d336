"""Why a run is slow: findings from timings, and the doctor."""
