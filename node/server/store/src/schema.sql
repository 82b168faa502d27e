-- Each `sealed` column is what the server reads back: an encoded value and its checksum.
-- The columns beside it are for look-up, and for the views. Times are milliseconds since 1970.

CREATE TABLE ledger (one INTEGER PRIMARY KEY, sealed BLOB NOT NULL);
CREATE TABLE log (position INTEGER PRIMARY KEY, sealed BLOB NOT NULL);
CREATE TABLE payload (digest BLOB PRIMARY KEY, sealed BLOB NOT NULL);

CREATE TABLE job (
    number INTEGER NOT NULL,
    task INTEGER NOT NULL, -- -1 for a job or a whole array
    id TEXT NOT NULL,
    name TEXT NOT NULL,
    owner TEXT NOT NULL,
    queue TEXT,
    project TEXT,
    account TEXT,
    submitted INTEGER NOT NULL,
    started INTEGER,
    at INTEGER NOT NULL,
    exec_site TEXT,
    exit_status INTEGER,
    run_count INTEGER NOT NULL,
    comment TEXT,
    sealed BLOB NOT NULL,
    UNIQUE (task, number)
);

CREATE TABLE attempt (
    origin TEXT NOT NULL,
    epoch INTEGER NOT NULL,
    serial INTEGER NOT NULL,
    job TEXT NOT NULL,
    owner TEXT NOT NULL,
    queue TEXT NOT NULL,
    project TEXT,
    exec_site TEXT NOT NULL,
    submitted INTEGER,
    at INTEGER NOT NULL,
    ncpus INTEGER NOT NULL,
    ngpus INTEGER NOT NULL,
    mem INTEGER NOT NULL,
    walltime_asked INTEGER NOT NULL,
    walltime INTEGER NOT NULL,
    cpu_time INTEGER NOT NULL,
    peak_mem INTEGER NOT NULL,
    exit_status INTEGER,
    sealed BLOB NOT NULL,
    UNIQUE (origin, epoch, serial)
);

CREATE TABLE action (
    at INTEGER NOT NULL,
    operator TEXT NOT NULL,
    action TEXT NOT NULL,
    sealed BLOB NOT NULL
);

CREATE TABLE verdict (
    at INTEGER NOT NULL,
    user TEXT NOT NULL,
    verdict TEXT NOT NULL,
    reason TEXT NOT NULL
);

CREATE VIEW jobs AS SELECT
    id, number, nullif(task, -1) AS task, name, owner, queue, project, account,
    datetime(submitted / 1000, 'unixepoch') AS submitted,
    datetime(started / 1000, 'unixepoch') AS started,
    datetime(at / 1000, 'unixepoch') AS finished,
    (started - submitted) / 1000.0 AS wait_s,
    exec_site, exit_status, run_count, comment
FROM job;

CREATE VIEW attempts AS SELECT
    job, origin, owner, queue, project, exec_site,
    datetime(submitted / 1000, 'unixepoch') AS submitted,
    datetime(at / 1000, 'unixepoch') AS ended,
    ncpus, ngpus, mem AS mem_bytes,
    walltime_asked / 1000.0 AS walltime_asked_s,
    walltime / 1000.0 AS walltime_s,
    cpu_time / 1000.0 AS cpu_time_s,
    peak_mem AS peak_mem_bytes, exit_status
FROM attempt;

CREATE VIEW usage AS SELECT
    strftime('%Y-%m', at / 1000, 'unixepoch') AS month, owner, project, exec_site,
    count(*) AS attempts,
    total(walltime / 3600000.0 * ncpus) AS cpu_hours,
    total(walltime / 3600000.0 * ngpus) AS gpu_hours
FROM attempt GROUP BY month, owner, project, exec_site;

CREATE VIEW audit AS SELECT datetime(at / 1000, 'unixepoch') AS at, operator, action FROM action;

CREATE VIEW verdicts AS SELECT
    strftime('%Y-%m', at / 1000, 'unixepoch') AS month, verdict, reason, count(*) AS count
FROM verdict GROUP BY month, verdict, reason;
