-- What format version 2 adds to schema.sql. It is applied to every store that lacks it, and version 1
-- does not notice it.

CREATE TABLE IF NOT EXISTS final_status (
    origin TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    serial INTEGER NOT NULL,
    at INTEGER NOT NULL,
    sealed BLOB NOT NULL,
    UNIQUE (origin, epoch, serial)
);
