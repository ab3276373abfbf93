//! Turns `/proc/PID/maps` into the events that the kernel would report: new mappings, and never their removal.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use super::tracee::Tracee;
use crate::run::{Backing, Event};

#[derive(Clone, PartialEq)]
struct Line {
    start: u64,
    end: u64,
    executable: bool,
    file_offset: u64,
    inode: u64,
    path: String,
}

impl Line {
    fn parse(text: &str) -> Option<Self> {
        let mut fields = text.splitn(6, ' ');
        let hex = |field: &str| u64::from_str_radix(field, 16).ok();
        let (start, end) = fields.next()?.split_once('-')?;
        Some(Self {
            start: hex(start)?,
            end: hex(end)?,
            executable: fields.next()?.contains('x'),
            file_offset: hex(fields.next()?)?,
            inode: fields.nth(1)?.parse().ok()?,
            path: fields
                .next()?
                .trim_start()
                .trim_end_matches(" (deleted)")
                .to_owned(),
        })
    }
}

/// The mappings of every process, as last read.
#[derive(Default)]
pub struct Maps {
    processes: HashMap<u32, Vec<Line>>,
    /// The inode that each path had when it was mapped.
    files: HashMap<PathBuf, u64>,
}

impl Maps {
    pub fn exec(&mut self, process: u32) {
        self.processes.remove(&process);
    }

    pub fn fork(&mut self, parent: u32, child: u32) {
        self.processes.insert(
            child,
            self.processes.get(&parent).cloned().unwrap_or_default(),
        );
    }

    fn at(&self, process: u32, address: u64) -> Option<&Line> {
        self.processes
            .get(&process)?
            .iter()
            .find(|line| (line.start..line.end).contains(&address))
    }

    pub fn inode_at(&self, process: u32, address: u64) -> Option<u64> {
        self.at(process, address).map(|line| line.inode)
    }

    pub fn is_generated(&self, process: u32, address: u64) -> bool {
        self.at(process, address)
            .is_none_or(|line| line.path.is_empty())
    }

    /// The mappings that are new since the last call.
    pub fn refresh(&mut self, process: u32, tracee: Tracee) -> Vec<Event> {
        let text = fs::read_to_string(format!("/proc/{}/maps", tracee.id())).unwrap_or_default();
        let lines: Vec<Line> = text.lines().filter_map(Line::parse).collect();
        let known = self
            .processes
            .insert(process, lines.clone())
            .unwrap_or_default();
        let new = lines
            .into_iter()
            .filter(|line| !known.contains(line) && line.path != "[vsyscall]");
        new.map(|line| Event::Map {
            process,
            range: line.start..line.end,
            file_offset: line.file_offset,
            backing: self.backing(&line, tracee),
        })
        .collect()
    }

    fn backing(&mut self, line: &Line, tracee: Tracee) -> Backing {
        match line.path.as_str() {
            _ if !line.executable => Backing::Data,
            "[vdso]" => Backing::Image(tracee.read(line.start, (line.end - line.start) as usize)),
            _ if line.inode == 0 => Backing::Generated,
            path => match fs::metadata(path) {
                Ok(file) => {
                    self.files.entry(path.into()).or_insert(file.ino());
                    Backing::File(path.into())
                }
                Err(_) => Backing::Lost,
            },
        }
    }

    /// Marks as lost the files that the program deleted or replaced after it had mapped them.
    pub fn forget_changed_files(&self, events: &mut [Event]) {
        for event in events {
            if let Event::Map { backing, .. } = event
                && let Backing::File(path) = backing
                && fs::metadata(&path).ok().map(|file| file.ino()) != self.files.get(path).copied()
            {
                *backing = Backing::Lost;
            }
        }
    }
}
