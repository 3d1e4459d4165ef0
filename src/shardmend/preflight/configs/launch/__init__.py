"""The rules for launch lines and sbatch files."""
