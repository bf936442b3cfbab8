//! The records that describe processes, threads and their mappings.

use stackloom_model::{Cursor, Kind, StringId, ThreadId};
use stackloom_perfevent::{Comm, Fork, Mmap, Record, misc};
use stackloom_symbols::{KERNEL_PATH, KERNEL_PID, Mapping, hex};

use super::Converter;
use crate::files::KernelImage;
use crate::format::record::{KERNEL_MODE, Origin, USER_MODE};
use crate::format::recording::Recording;

const KSYMBOL_UNREGISTER: u16 = 1;

/// What perf calls its child until that has run the command.
const PLACEHOLDER_NAME: &str = "perf-exec";

impl Converter {
    pub(super) fn mmap(
        &mut self,
        record: Record,
        origin: Origin,
        recording: &Recording,
    ) -> Option<()> {
        let map = Mmap::parse(record)?;
        let Mmap { pid, tid, start, size, offset, .. } = map;
        let mut mapping = Mapping {
            start,
            end: start.saturating_add(size),
            offset,
            data: map.is_data,
            device: u64::from(map.minor) << 32 | u64::from(map.major),
            inode: map.inode,
            build_id: map.build_id.into(),
            ..Mapping::default()
        };
        let text = String::from_utf8_lossy(map.path);
        let kernel_symbol = text.strip_prefix(KERNEL_PATH);
        let path = kernel_symbol.map_or(&*text, |_| KERNEL_PATH);
        if mapping.build_id.is_empty() {
            mapping.build_id = recording.build_ids.get(path).cloned().unwrap_or_default();
        }
        mapping.path = path.into();

        let (pid, thread) = match record.cpu_mode() {
            KERNEL_MODE => (KERNEL_PID, ThreadId::NONE),
            USER_MODE => (pid, self.thread(pid, tid)),
            _ => return Some(()),
        };
        if pid == KERNEL_PID {
            self.stacks.name_postponed(&mut self.out);
        }
        if let Some(symbol) = kernel_symbol {
            // The offset is the symbol's address. Old versions of perf map from address 0.
            let build_id = mapping.build_id.clone();
            self.kernel.get_or_init(|| KernelImage {
                symbol: symbol.into(),
                address: offset,
                size,
                build_id,
            });
            if size == 0 {
                mapping.end = u64::MAX;
            }
        } else if pid == KERNEL_PID {
            mapping.path = module_name(path).into();
        }
        if !mapping.data && !mapping.is_anonymous() {
            let module = self.out.names.module(&mapping.path, &hex(&mapping.build_id));
            self.push("mmap", origin, thread, Kind::ModuleLoad { module, start, size }, |_| {});
        }
        self.stacks.symbols.map(pid, mapping);
        Some(())
    }

    /// A BPF program or a trampoline. Like perf, this makes each a module of its own.
    pub(super) fn kernel_symbol(&mut self, record: Record) -> Option<()> {
        let mut body = Cursor::new(record.body);
        let (start, size, _kind, flags) = (body.u64()?, body.u32()?, body.u16()?, body.u16()?);
        if flags & KSYMBOL_UNREGISTER == 0 {
            let (end, path) = (start.saturating_add(size.into()), body.text().into());
            self.stacks.name_postponed(&mut self.out);
            self.stacks.symbols.map(KERNEL_PID, Mapping { start, end, path, ..Mapping::default() });
        }
        Some(())
    }

    /// An exec leaves the old mappings in place: samples taken in the kernel meanwhile still
    /// return to them, and the new program's cover whatever it runs.
    pub(super) fn comm(&mut self, record: Record, origin: Origin) -> Option<()> {
        let Comm { pid, tid, name, is_exec } = Comm::parse(record)?;
        let name = String::from_utf8_lossy(name);
        let is_found_running = origin.time == 0 || !self.threads.has_name(tid);
        let is_new_program = is_exec || is_found_running;
        self.threads.rename(pid, tid, self.out.names.string(&name));
        if name != PLACEHOLDER_NAME {
            let starts = Kind::ProcessStart { parent: 0, command: StringId::NONE };
            let (thread, kind) = (
                self.thread(pid, tid),
                if pid == tid && is_new_program { starts } else { Kind::Generic },
            );
            self.push("comm", origin, thread, kind, |out| out.text("comm", &name));
        }
        Some(())
    }

    pub(super) fn fork(&mut self, record: Record, origin: Origin) -> Option<()> {
        let Fork { pid, parent_pid: parent, tid, parent_tid } = Fork::parse(record)?;
        self.threads.fork(pid, tid, parent_tid);
        let mut kind = Kind::ThreadStart;
        if pid != parent && pid == tid {
            kind = Kind::ProcessStart { parent, command: StringId::NONE };
            match record.misc & misc::FORK_EXEC {
                0 => self.stacks.symbols.fork(parent, pid),
                _ => self.stacks.symbols.clear(pid),
            }
        }
        // A made-up record has no time, and is followed by one with the thread's own name.
        if origin.time != 0 {
            let thread = self.thread(pid, tid);
            self.push("fork", origin, thread, kind, |out| {
                out.unsigned("parent_tid", parent_tid.into())
            });
        }
        Some(())
    }

    pub(super) fn exit(&mut self, record: Record, origin: Origin) -> Option<()> {
        let Fork { pid, tid, .. } = Fork::parse(record)?;
        let thread = self.thread(pid, tid);
        self.threads.exit(pid, tid, self.now);
        // The record has no status, and the first thread may leave before the others.
        self.push("exit", origin, thread, Kind::ThreadEnd, |_| {});
        Some(())
    }
}

/// `[snd_hda]` for `/lib/modules/…/snd-hda.ko.xz`, as `/proc/kallsyms` has it.
fn module_name(path: &str) -> String {
    match path.rsplit('/').next().and_then(|file| file.split_once(".ko")) {
        Some((name, _)) => format!("[{}]", name.replace('-', "_")),
        None => path.into(),
    }
}
