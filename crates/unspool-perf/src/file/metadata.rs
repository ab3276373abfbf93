//! What a recording says of its machine and its events: a file's features, or a pipe's records.

use unspool::Bytes;
use unspool_elf::BuildId;

use crate::Session;
use crate::error::Cause;
use crate::machine::Machine;
use crate::state::kernel::KERNEL_DSO;
use crate::wire::attr::Attr;
use crate::wire::kept::{self, Kept};
use crate::wire::switch::Layout;
use crate::wire::{Cursor, Header, Mode, kind, until_nul};

pub const TRACING_DATA: u32 = 1;
pub const BUILD_ID: u32 = 2;
pub const OS_RELEASE: u32 = 4;
pub const ARCH: u32 = 6;
pub const EVENT_DESC: u32 = 12;
pub const SAMPLE_TIME: u32 = 21;
pub const DIR_FORMAT: u32 = 24;

pub const MISC_BUILD_ID_SIZE: u32 = 15;
pub const BUILD_ID_SIZE: usize = 20;
const UPDATE_NAME: u64 = 2;
/// What a pipe's metadata may take in memory. The formats of all tracepoints come to a few MB.
const MAX_METADATA_BYTES: usize = 64 << 20;
/// Bounds the names of events, the architecture and the release, which samples repeat.
const MAX_TEXT: usize = 1024;

#[derive(Debug, Default)]
pub struct Metadata {
    /// As they came, for writing them out again. A pipe has one [`BUILD_ID`] for each file.
    pub features: Vec<(u32, Bytes)>,
    pub is_directory: bool,
    /// The start of the recorder's section, while a pipe has yet to give the rest.
    kept: Vec<u8>,
    bytes: usize,
}

impl Metadata {
    /// Counts a piece that is about to be kept.
    pub fn reserve(&mut self, size: usize) -> Result<(), Cause> {
        self.bytes = self.bytes.saturating_add(size).saturating_add(128);
        if self.bytes > MAX_METADATA_BYTES {
            return Err(Cause::Limit(MAX_METADATA_BYTES, "bytes of metadata"));
        }
        Ok(())
    }

    /// `None` if the feature is damaged.
    pub fn add_feature(&mut self, id: u32, contents: Bytes, session: &mut Session) -> Option<()> {
        let mut cursor = Cursor::new(&contents, session.events.endian);
        match id {
            TRACING_DATA => session.events.sched_switch = Layout::find(&contents),
            BUILD_ID => read_build_ids(&contents, session)?,
            OS_RELEASE => session.kernel_mut().release = Some(string(&mut cursor)?),
            ARCH => {
                session.machine = Some(Machine::from_name(
                    &string(&mut cursor).filter(|name| !name.is_empty())?,
                ))
            }
            EVENT_DESC => read_event_names(cursor, session)?,
            kept::FEATURE => {
                let kept = session.files.kept.insert(Kept::parse(&contents)?.into());
                let interpreted = std::sync::Arc::make_mut(&mut session.interpreted);
                kept.each_interpreted(|code| interpreted.add(code))?;
            }
            _ => {}
        }
        self.features.push((id, contents));
        Some(())
    }

    /// Collects the recorder's section from a pipe. `None` if it is damaged.
    fn add_kept(&mut self, part: &[u8], session: &mut Session) -> Option<()> {
        self.kept.extend_from_slice(part);
        if kept::size(&self.kept).is_none_or(|size| size > self.kept.len() as u64) {
            return Some(());
        }
        let section = Kept::find(&std::mem::take(&mut self.kept).into());
        section.map_or(Some(()), |it| self.add_feature(kept::FEATURE, it?, session))
    }

    /// Takes in a record of the perf tool, positioned after its header. Returns false if that is
    /// all there is to it, and true if a copy of the recording needs the record too.
    pub fn take_record(
        &mut self,
        mut record: Cursor<'_>,
        header: Header,
        session: &mut Session,
    ) -> Result<bool, Cause> {
        let intact = match header.kind {
            kind::ATTR => {
                self.reserve(header.size)?;
                let size = Attr::parse(record.rest(), session.events.endian)?.size;
                session.events.add(
                    record.rest(),
                    record.words(Header::SIZE + size..header.size),
                )?;
                Some(())
            }
            kind::FEATURE => {
                self.reserve(header.size)?;
                let id = record.u64().and_then(|id| u32::try_from(id).ok());
                id.and_then(|id| self.add_feature(id, record.rest().to_vec().into(), session))
            }
            kind::BUILD_ID => {
                self.reserve(header.size)?;
                self.add_feature(BUILD_ID, record.at(0).rest().to_vec().into(), session)
            }
            kind::FINISHED_ROUND => {
                let part = kept::part_in_pipe(record.rest()).unwrap_or_default();
                self.reserve(header.size)?;
                self.add_kept(part, session)
            }
            kind::EVENT_UPDATE | kind::EVENT_TYPE => {
                rename(record, header, session);
                return Ok(true);
            }
            _ => return Ok(true),
        };
        if intact.is_none() {
            session.count_skipped(&Cause::Damaged(
                "a record of metadata does not hold what its type needs",
            ));
        }
        Ok(false)
    }
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(until_nul(&bytes[..bytes.len().min(MAX_TEXT)])).into_owned()
}

/// `struct perf_header_string`.
pub fn string(cursor: &mut Cursor<'_>) -> Option<String> {
    let length = cursor.u32()?;
    cursor.take(length.into()).map(text)
}

fn rename(mut record: Cursor<'_>, header: Header, session: &mut Session) -> Option<()> {
    let events = &mut session.events;
    let index = match (header.kind, record.u64()?) {
        (kind::EVENT_UPDATE, UPDATE_NAME) => events.index_of(record.u64()?)?,
        (kind::EVENT_TYPE, config) => events
            .list
            .iter()
            .position(|event| event.is_tracepoint() && event.attr.config == config)?,
        _ => return None,
    };
    events.rename(index, text(record.rest()));
    Some(())
}

/// A count and the size of an attr, then for each event its attr, a count, its name and its ids.
fn read_event_names(mut cursor: Cursor<'_>, session: &mut Session) -> Option<()> {
    let (count, attr_size) = (cursor.u32()?, cursor.u32()?);
    for position in 0..count as usize {
        cursor.take(attr_size.into())?;
        let id_count = cursor.u32()?;
        let name = string(&mut cursor)?;
        let ids = cursor.skip(id_count.into(), 8)?;
        let index = cursor
            .words(ids)
            .next()
            .and_then(|id| session.events.index_of(id));
        if !name.is_empty() {
            session.events.rename(index.unwrap_or(position), name);
        }
    }
    Some(())
}

/// A sequence of `struct perf_record_header_build_id`.
fn read_build_ids(mut table: &[u8], session: &mut Session) -> Option<()> {
    let endian = session.events.endian;
    while !table.is_empty() {
        let header = Header::parse(table, endian)?;
        let (entry, rest) = table.split_at_checked(header.size)?;
        table = rest;
        let mut cursor = Cursor::new(entry, endian).at(Header::SIZE + 4);
        let (id, path) = (cursor.take(24)?, until_nul(cursor.rest()));
        let size = if header.has(MISC_BUILD_ID_SIZE) {
            id[BUILD_ID_SIZE].into()
        } else {
            BUILD_ID_SIZE
        };
        let id = BuildId::new(id[..BUILD_ID_SIZE].get(..size)?);
        // perf lists the kernel under the path of its vmlinux when it has found one.
        let is_vmlinux = path.starts_with(b"/") && !path.windows(3).any(|part| part == b".ko");
        match header.mode() {
            Mode::Foreign => {}
            Mode::Kernel if path.starts_with(KERNEL_DSO) || is_vmlinux => {
                session.kernel_mut().build_id = Some(id)
            }
            _ => session.files.list(path, id)?,
        }
    }
    Some(())
}
