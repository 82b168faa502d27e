//! A whole store as one stream: the format of backups, and of transfers to a new or lagging
//! replica.
//!
//! [`MAGIC`] and the site's format version are followed by the attachment, the snapshot file and
//! the database. Each is a `u64` length, that many bytes and their CRC-32. Numbers are
//! little-endian.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use hansa_model::Version;
use hansa_model::limits::MAX_FRAME_BYTES;
use hansa_replica::{RaftMetadata, ReplicaStorageError, StoredSnapshot};
use rusqlite::Connection;

use crate::checksum::decode_checksummed;
use crate::error::{StoreError, check_version, with_path_context};
use crate::files::{self, DATABASE_FILE};
use crate::store::copy_all_pages;
use crate::{Store, log};

const MAGIC: [u8; 12] = *b"Hansa image\n";

/// A completely received archive. Its files are removed when it is dropped.
pub struct StoreArchive {
    store: Store,
    attachment: Vec<u8>,
}

impl StoreArchive {
    /// Unpacks an archive from `reader` under `directory`, the directory of the destination store.
    pub fn from_reader(
        directory: &Path,
        reader: &mut impl Read,
    ) -> Result<Self, ReplicaStorageError> {
        let temp_directory = with_path_context(directory, || {
            files::create_private_directory(directory)?;
            Ok(files::create_temp_directory(directory)?)
        })?;
        let attachment = match unpack_archive(reader, temp_directory.path()) {
            Ok(attachment) => attachment,
            Err(StoreError::Corrupt(cause)) => {
                return Err(ReplicaStorageError::InvalidArchive(cause));
            }
            Err(StoreError::Io(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(ReplicaStorageError::InvalidArchive("the archive is truncated".into()));
            }
            Err(StoreError::Version(found)) => {
                return Err(ReplicaStorageError::Version { location: "the backup".into(), found });
            }
            Err(error) => return with_path_context(directory, || Err(error)),
        };
        let mut store = Store::open(temp_directory.path())?;
        store.temp_directory = Some(temp_directory);
        Ok(Self { store, attachment })
    }

    /// Returns the data that the exporter attached, such as the site's keys.
    pub fn attachment(&self) -> &[u8] {
        &self.attachment
    }
}

/// Converts an archive to the store that
/// [`Replica::handle_archive_fetched`](hansa_replica::Replica::handle_archive_fetched) takes.
impl From<StoreArchive> for Store {
    fn from(archive: StoreArchive) -> Self {
        archive.store
    }
}

pub(crate) fn export_archive(
    directory: &Path,
    db: &Connection,
    attachment: &[u8],
    writer: &mut impl Write,
) -> Result<(), StoreError> {
    let temp_directory = files::create_temp_directory(directory)?;
    let temp_path = temp_directory.path().join(DATABASE_FILE);
    let (snapshot, version) = copy_database(directory, db, &temp_path)?;
    writer.write_all(&MAGIC)?;
    writer.write_all(&version.0.to_le_bytes())?;
    write_section(attachment, attachment.len() as u64, writer)?;
    for file in [snapshot, File::open(temp_path)?] {
        write_section(&file, file.metadata()?.len(), writer)?;
    }
    Ok(writer.flush()?)
}

/// Copies the database to `destination` in one transaction, and returns the snapshot file and
/// format version as of that transaction.
fn copy_database(
    directory: &Path,
    db: &Connection,
    destination: &Path,
) -> Result<(File, Version), StoreError> {
    let mut missing_index = None;
    loop {
        let transaction = db.unchecked_transaction()?;
        let (RaftMetadata { snapshot_index: index, version, .. }, _) =
            log::read_metadata(&transaction)?;
        match File::open(files::get_snapshot_path(directory, index)) {
            Ok(snapshot) => {
                let mut destination_db = Connection::open(destination)?;
                destination_db
                    .execute_batch("PRAGMA synchronous = OFF; PRAGMA journal_mode = OFF")?;
                copy_all_pages(&transaction, &mut destination_db)?;
                return Ok((snapshot, version));
            }
            // The replica has just switched to a newer snapshot, so retry.
            Err(_) if missing_index != Some(index) => missing_index = Some(index),
            Err(error) => return Err(error.into()),
        }
    }
}

fn unpack_archive(reader: &mut impl Read, directory: &Path) -> Result<Vec<u8>, StoreError> {
    if read_array(reader)? != MAGIC {
        return Err(StoreError::Corrupt("the archive's magic bytes do not match".into()));
    }
    check_version(Version(u16::from_le_bytes(read_array(reader)?)))?;
    let (mut attachment, snapshot) = (Vec::new(), directory.join("snapshot"));
    read_section(reader, MAX_FRAME_BYTES as u64, &mut attachment)?;
    read_section(reader, u64::MAX, &mut files::open_private_file(&snapshot)?)?;
    read_section(reader, u64::MAX, &mut files::open_private_file(&directory.join(DATABASE_FILE))?)?;
    let StoredSnapshot { index, .. } =
        decode_checksummed(&fs::read(&snapshot)?, "the archive's snapshot")?;
    fs::rename(snapshot, files::get_snapshot_path(directory, index))?;
    Ok(attachment)
}

fn write_section(mut reader: impl Read, length: u64, writer: &mut impl Write) -> io::Result<()> {
    writer.write_all(&length.to_le_bytes())?;
    let checksum = copy_with_checksum(&mut reader, length, writer)?;
    writer.write_all(&checksum.to_le_bytes())
}

fn read_section(
    reader: &mut impl Read,
    limit: u64,
    writer: &mut impl Write,
) -> Result<(), StoreError> {
    let length = u64::from_le_bytes(read_array(reader)?);
    if length > limit
        || copy_with_checksum(reader, length, writer)? != u32::from_le_bytes(read_array(reader)?)
    {
        return Err(StoreError::Corrupt("an archive section does not match its checksum".into()));
    }
    Ok(())
}

/// Copies `length` bytes from `reader` to `writer` and returns their CRC-32.
fn copy_with_checksum(
    reader: &mut impl Read,
    mut length: u64,
    writer: &mut impl Write,
) -> io::Result<u32> {
    let (mut buffer, mut checksum) = (vec![0; 256 << 10], crc32fast::Hasher::new());
    while length > 0 {
        let size = length.min(buffer.len() as u64);
        let chunk = &mut buffer[..size as usize];
        reader.read_exact(chunk)?;
        checksum.update(chunk);
        writer.write_all(chunk)?;
        length -= size;
    }
    Ok(checksum.finalize())
}

fn read_array<const N: usize>(reader: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    reader.read_exact(&mut bytes).map(|()| bytes)
}
