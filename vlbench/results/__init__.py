"""Result files: their records, storage, compression and migration from earlier formats."""
