"""What every stage needs: errors that name their fix, atomic files, and progress."""
