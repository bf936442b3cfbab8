//! What `dump` prints.

use std::collections::HashMap;
use std::io::{self, Write};

use indexmap::IndexMap;
use serde::Serialize;
use stackloom_analysis::Paths;
use stackloom_analysis::events::Word;
use stackloom_analysis::states::Reasons;
use stackloom_model::{Dump, DumpedProcess, Gil, Tables, TaskId, WaitReason, printable};

#[derive(Serialize)]
pub struct Process<'a> {
    pid: u32,
    name: &'a str,
    command: &'a str,
    python: Option<&'a str>,
    threads: Vec<Thread<'a>>,
    tasks: Vec<Task<'a>>,
    children: Vec<Process<'a>>,
}

#[derive(Serialize)]
struct Thread<'a> {
    tid: u32,
    name: &'a str,
    state: &'static str,
    reason: Option<WaitReason>,
    gil: Gil,
    task: Option<&'a str>,
    stack: Vec<String>,
}

#[derive(Serialize)]
struct Task<'a> {
    name: &'a str,
    awaited_by: Option<&'a str>,
    stack: Vec<String>,
}

impl<'a> Process<'a> {
    /// The first process of the dump, with its descendants inside it.
    pub fn tree(dump: &'a Dump, plumbing: bool) -> Option<Self> {
        let mut paths = Paths::new(plumbing);
        let mut reasons = Reasons::default();
        let mut children = HashMap::<u32, Vec<Self>>::new();
        let mut first = None;
        for (index, dumped) in dump.processes.iter().enumerate().rev() {
            let mut process = Self::new(dumped, &dump.tables, &mut paths, &mut reasons);
            process.children = children.remove(&dumped.pid).unwrap_or_default();
            process.children.sort_by_key(|child| child.pid);
            match index {
                0 => first = Some(process),
                _ => children.entry(dumped.parent).or_default().push(process),
            }
        }
        first
    }

    fn new(
        dump: &'a DumpedProcess,
        tables: &'a Tables,
        paths: &mut Paths,
        reasons: &mut Reasons,
    ) -> Self {
        let mut text = |stack| {
            let path = paths.of(tables, stack);
            paths.text(tables, path)
        };
        let task_name = |task: TaskId| (!task.is_none()).then(|| &*tables[tables[task].name]);
        let threads = dump.threads.iter().map(|thread| Thread {
            tid: thread.tid,
            name: &thread.name,
            state: match thread.wait {
                _ if thread.is_stopped => "stopped",
                Some(_) => "blocked",
                None => "running",
            },
            reason: thread.wait.filter(|_| !thread.is_stopped).map(|reason| match reason {
                WaitReason::Other => reasons.of(tables, thread.place.stack),
                known => known,
            }),
            gil: thread.place.gil,
            task: task_name(thread.place.task),
            stack: text(thread.place.stack),
        });
        let threads = threads.collect();
        let tasks = dump.tasks.iter().map(|&(task, stack)| Task {
            name: &tables[tables[task].name],
            awaited_by: task_name(tables[task].awaited_by),
            stack: text(stack),
        });
        Self {
            pid: dump.pid,
            name: &dump.name,
            command: &dump.command,
            python: dump.python.as_deref(),
            threads,
            tasks: tasks.collect(),
            children: Vec::new(),
        }
    }
}

pub fn write(out: &mut dyn Write, process: &Process) -> io::Result<()> {
    write_family(out, process, None)
}

fn write_family(out: &mut dyn Write, process: &Process, parent: Option<u32>) -> io::Result<()> {
    write_process(out, process, parent)?;
    for child in &process.children {
        writeln!(out)?;
        write_family(out, child, Some(process.pid))?;
    }
    Ok(())
}

fn write_process(out: &mut dyn Write, process: &Process, parent: Option<u32>) -> io::Result<()> {
    let parent = parent.map(|pid| format!(", child of {pid}")).unwrap_or_default();
    let python = process.python.map(|version| format!(" (Python {version})")).unwrap_or_default();
    writeln!(out, "Process {}{python}{parent}: {}", process.pid, printable(process.command))?;
    let threads = process.threads.iter().map(|thread| {
        let mut state = thread.state.to_owned();
        state.extend(thread.reason.map(|reason| format!(" ({})", reason.word())));
        state.extend((thread.gil == Gil::Held).then_some(", holding the GIL"));
        state.extend(thread.task.map(|task| format!(", in task \"{task}\"")));
        (format!("Thread {} \"{}\": {state}", thread.tid, thread.name), &thread.stack)
    });
    let tasks = process.tasks.iter().map(|task| {
        let awaiter = task.awaited_by.map(|by| format!(", awaited by \"{by}\""));
        (format!("Task \"{}\": suspended{}", task.name, awaiter.unwrap_or_default()), &task.stack)
    });
    // The idle threads of a pool share one stack, which is shown once.
    let mut by_stack = IndexMap::<_, Vec<_>>::new();
    for (title, stack) in threads.chain(tasks) {
        by_stack.entry(stack).or_default().push(title);
    }
    for (stack, titles) in by_stack {
        writeln!(out)?;
        for title in titles {
            writeln!(out, "{}", printable(&title))?;
        }
        for run in stack.chunk_by(String::eq).rev() {
            match run.len() {
                1 => writeln!(out, "    {}", printable(&run[0]))?,
                times => writeln!(out, "    {}, {times} times", printable(&run[0]))?,
            }
        }
    }
    Ok(())
}
