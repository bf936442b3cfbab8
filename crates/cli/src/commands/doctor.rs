#![cfg_attr(not(target_os = "linux"), allow(unused_imports, reason = "most checks are Linux's"))]

use std::process::{Command, ExitCode, Stdio};

use anyhow::{Result, bail, ensure};
use serde::Serialize;
use stackloom_model::{CaptureKind, printable};
use stackloom_session::{HeldCommand, RecordOptions, Recorder, Support, Target};
use stackloom_wprp::{Collector, HardwareCounter, Mode, Plan, Provider};

use crate::printing::print;

#[cfg(target_os = "linux")]
const ADD_PTRACE: &str = "start the container with --cap-add SYS_PTRACE";

/// Show what this machine allows, and how to unlock the rest
#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    works: bool,
    /// What it gives, or why it does not work.
    detail: String,
    remedy: Option<String>,
}

fn finding(name: &'static str, gives: &str, outcome: Result<()>, remedy: &str) -> Finding {
    match outcome {
        Ok(()) => Finding { name, works: true, detail: gives.into(), remedy: None },
        Err(error) => Finding {
            name,
            works: false,
            detail: format!("{error:#}"),
            remedy: Some(remedy.into()),
        },
    }
}

/// Also says whether any capture works.
#[cfg(target_os = "linux")]
fn examine() -> (Vec<Finding>, bool) {
    let is_root = nix::unistd::geteuid().is_root();
    let (kernel, unlock) = match stackloom_linux::KernelCapture::check() {
        Ok(()) => (trial(CaptureKind::Kernel), "remove the cause that is named above".into()),
        Err(obstacle) => (Err(anyhow::anyhow!(obstacle.reason)), obstacle.remedy),
    };
    let portable = trial(CaptureKind::Portable);
    let has_kernel = kernel.is_ok();
    let capture = if has_kernel { CaptureKind::Kernel } else { CaptureKind::Portable };
    let can_record = has_kernel || portable.is_ok();
    let traces_all = has_ptrace_capability();
    let attach = if has_kernel { Ok(()) } else { may_attach(traces_all, portable.is_ok()) };
    let allow_ptrace = match (is_root, yama_scope().as_str()) {
        (false, _) => "add --sudo",
        (true, "3") => {
            "use the kernel capture, since only a reboot lowers kernel.yama.ptrace_scope"
        }
        (true, _) => ADD_PTRACE,
    };
    let unless_locked = |remedy| if has_kernel { remedy } else { "unlock the kernel capture" };

    let providers = vec![Provider { name: "sched:sched_switch".into(), ..Provider::default() }];
    let counters =
        vec![HardwareCounter { counted: vec!["TotalCycles".into()], ..Default::default() }];
    let findings = vec![
        finding(
            "kernel capture",
            "Python, native and kernel stacks; exact waits; wakers",
            kernel,
            &unlock,
        ),
        finding(
            "portable capture",
            "Python and native stacks; sampled waits",
            portable,
            allow_ptrace,
        ),
        finding(
            "attaching (--pid)",
            if traces_all { "any process" } else { "your own processes" },
            attach,
            allow_ptrace,
        ),
        finding(
            "tracepoints",
            "providers such as sched:* and block:*; system calls, disk and file I/O",
            supports(Collector { providers, ..Collector::default() }, capture),
            unless_locked("mount -t tracefs tracefs /sys/kernel/tracing"),
        ),
        finding(
            "hardware counters",
            "cycles, instructions, cache and branch misses",
            supports(Collector { counters, ..Collector::default() }, capture),
            unless_locked("use real hardware, or a virtual machine that passes its PMU through"),
        ),
        finding(
            "named sessions",
            "start, snapshot and live:NAME",
            stackloom_session::socket_folder().map(drop),
            "export STACKLOOM_RUNTIME_DIR=$HOME",
        ),
    ];
    (findings, can_record)
}

#[cfg(not(target_os = "linux"))]
fn examine() -> (Vec<Finding>, bool) {
    let portable = trial(CaptureKind::Portable);
    let remedy = "record on Linux or on x64 Windows";
    let gives = "Python and native stacks; sampled waits";
    let mut findings = vec![finding("portable capture", gives, portable, remedy)];
    if cfg!(windows) {
        let gives = "Python, native and kernel stacks; exact waits; wakers; providers";
        let remedy = "use a console with administrator rights, on real Windows";
        findings.insert(0, finding("ETW capture", gives, trial(CaptureKind::Etw), remedy));
    }
    let can_record = findings.iter().any(|finding| finding.works);
    (findings, can_record)
}

pub fn run(args: Args) -> Result<ExitCode> {
    let (mut findings, can_record) = examine();
    findings.push(finding(
        "Python package",
        "--instrument, --frames and script",
        stackloom_provider::Installation::find().map(drop),
        "pip install the stackloom wheel, which holds both it and this command",
    ));
    print(&findings, args.json, |out, findings| {
        for Finding { name, works, detail, remedy } in findings {
            let detail = printable(detail.lines().next().unwrap_or_default());
            writeln!(out, "{:3}  {name:18}  {detail}", if *works { "yes" } else { "no" })?;
            if let Some(remedy) = remedy {
                writeln!(out, "{:25}to unlock it: {remedy}", "")?;
            }
        }
        Ok(())
    })?;
    Ok(if can_record { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Records a brief child, since only a real recording meets every sandbox's rules.
fn trial(capture: CaptureKind) -> Result<()> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg("--version").stdout(Stdio::null());
    let mut child = HeldCommand::spawn(command, false)?;
    let profiles = stackloom_wprp::select(&[], Mode::File)?;
    let options = RecordOptions::new(Target::Launched(child.pid()), profiles);
    let options = RecordOptions { capture: Some(capture), ..options };
    Recorder::start_with(options, |_| child.release())?.wait()?;
    child.wait().map(drop)
}

#[cfg(target_os = "linux")]
fn has_ptrace_capability() -> bool {
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let digits = status.lines().find_map(|line| line.strip_prefix("CapEff:")).unwrap_or_default();
    u64::from_str_radix(digits.trim(), 16).is_ok_and(|bits| bits & CAP_SYS_PTRACE != 0)
}

/// Empty where there is no Yama.
#[cfg(target_os = "linux")]
fn yama_scope() -> String {
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
    scope.unwrap_or_default().trim().into()
}

#[cfg(target_os = "linux")]
fn may_attach(traces_all: bool, has_portable: bool) -> Result<()> {
    ensure!(has_portable, "neither capture works");
    match yama_scope().as_str() {
        "" | "0" => Ok(()),
        "1" | "2" if traces_all => Ok(()),
        scope => bail!("kernel.yama.ptrace_scope is {scope}"),
    }
}

#[cfg(target_os = "linux")]
fn supports(collector: Collector, capture: CaptureKind) -> Result<()> {
    let elements = stackloom_session::support(&Plan { collectors: vec![collector] }, capture);
    let missing = elements.into_iter().find(|element| element.support == Support::Unavailable);
    missing.map_or(Ok(()), |element| bail!(element.detail))
}
