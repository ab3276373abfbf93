//! A program under qemu-user, driven through QEMU's gdb stub.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use super::Target;

/// How long QEMU may take to start or to answer.
const PATIENCE: Duration = Duration::from_secs(60);
/// gdb's number for `SIGTRAP`, which reports a step or a breakpoint.
const TRAP: u8 = 5;

/// Why the program stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    Trap,
    /// A signal is about to be delivered. The number is gdb's.
    Signal(u8),
    Exited(u8),
}

struct Emulator(Child);

impl Drop for Emulator {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// A stopped program.
pub struct Stub {
    emulator: Emulator,
    socket: BufReader<UnixStream>,
    /// The emulator's memory. Reading it costs no packets.
    memory: File,
    guest_base: u64,
}

impl Stub {
    /// Starts `program` with an empty environment, stopped before its first instruction.
    pub fn start(target: Target, program: &Path, arguments: &[String]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("gdb");
        let emulator = Command::new("env")
            .args(["-i", target.emulator()])
            .args(target.emulator_options())
            .args(["-L", &format!("/usr/{}", target.triple())])
            .arg("-g")
            .args([&path, program])
            .args(arguments)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .spawn()?;
        let mut emulator = Emulator(emulator);
        let started = Instant::now();
        let socket = loop {
            if let Ok(socket) = UnixStream::connect(&path) {
                break socket;
            }
            let running = emulator.0.try_wait()?.is_none() && started.elapsed() < PATIENCE;
            ensure!(running, "{} did not start", target.emulator());
            sleep(Duration::from_millis(5));
        };
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(Self {
            memory: File::open(format!("/proc/{}/mem", emulator.0.id()))?,
            emulator,
            socket: BufReader::new(socket),
            guest_base: target.guest_base(),
        })
    }

    fn ask(&mut self, question: &str) -> Result<String> {
        // The leading `+` acknowledges the last answer, which saves a wake-up for each packet.
        let sum = question.bytes().fold(0, u8::wrapping_add);
        let packet = format!("+${question}#{sum:02x}");
        self.socket.get_mut().write_all(packet.as_bytes())?;
        self.socket.skip_until(b'$')?;
        let mut answer = Vec::new();
        self.socket.read_until(b'#', &mut answer)?;
        ensure!(answer.pop().is_some(), "QEMU did not answer `{question}`");
        self.socket.read_exact(&mut [0; 2])?;
        Ok(String::from_utf8(answer)?)
    }

    fn order(&mut self, order: &str) -> Result<()> {
        let answer = self.ask(order)?;
        ensure!(answer == "OK", "QEMU answered `{order}` with `{answer}`");
        Ok(())
    }

    fn resume(&mut self, order: &str) -> Result<Stop> {
        let answer = self.ask(order)?;
        let number = u8::from_str_radix(answer.get(1..3).context("no stop reply")?, 16)?;
        Ok(match answer.as_bytes()[0] {
            b'T' | b'S' if number == TRAP => Stop::Trap,
            b'T' | b'S' => Stop::Signal(number),
            b'W' => Stop::Exited(number),
            _ => bail!("the program was killed: {answer}"),
        })
    }

    /// Runs one instruction.
    pub fn step(&mut self) -> Result<Stop> {
        self.resume("s")
    }

    /// Delivers `signal`, if any, and runs to one of `addresses`.
    pub fn run_to(&mut self, addresses: &[u64], signal: Option<u8>) -> Result<Stop> {
        for address in addresses {
            self.order(&format!("Z0,{address:x},4"))?;
        }
        let stop = self.resume(&signal.map_or("c".into(), |signal| format!("C{signal:02x}")))?;
        if !matches!(stop, Stop::Exited(_)) {
            for address in addresses {
                self.order(&format!("z0,{address:x},4"))?;
            }
        }
        Ok(stop)
    }

    /// The core registers, in gdb's layout.
    pub fn registers(&mut self) -> Result<Vec<u8>> {
        Ok(hex::decode(self.ask("g")?)?)
    }

    pub fn set_registers(&mut self, bytes: &[u8]) -> Result<()> {
        self.order(&format!("G{}", hex::encode(bytes)))
    }

    /// Up to `size` bytes of the program's memory.
    pub fn read(&self, address: u64, size: usize) -> Vec<u8> {
        let mut bytes = vec![0; size];
        let read = self.memory.read_at(&mut bytes, self.guest_base + address);
        bytes.truncate(read.unwrap_or(0));
        bytes
    }

    /// A little-endian number of `size` bytes.
    pub fn number(&self, address: u64, size: usize) -> u64 {
        little_endian(&self.read(address, size))
    }

    /// The emulator's `/proc/PID/maps`.
    pub fn host_maps(&self) -> Result<String> {
        let path = format!("/proc/{}/maps", self.emulator.0.id());
        Ok(fs::read_to_string(path)?)
    }
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    let digits = bytes.iter().rev();
    digits.fold(0, |number, &byte| number << 8 | u64::from(byte))
}
