use std::process::ExitCode;

/// Show every thread's stack and state now, as for a process that hangs
#[derive(clap::Args)]
pub struct Args {
    /// The process to look at, with its descendants
    #[arg(long)]
    pid: u32,
    /// Print JSON, with each stack root first
    #[arg(long)]
    json: bool,
    /// Also show the interpreter's own native frames
    #[arg(long)]
    plumbing: bool,
}

#[cfg(not(any(target_os = "linux", all(windows, target_arch = "x86_64"))))]
pub fn run(_: Args) -> anyhow::Result<ExitCode> {
    anyhow::bail!("dump works on Linux and x64 Windows only")
}

#[cfg(any(target_os = "linux", all(windows, target_arch = "x86_64")))]
pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    use crate::{listing, printing};

    #[cfg(target_os = "linux")]
    let dump = stackloom_linux::dump(args.pid)?;
    #[cfg(windows)]
    let dump = stackloom_session::dump(args.pid)?;
    dump.notes.iter().for_each(printing::say);
    let process = listing::Process::tree(&dump, args.plumbing);
    let process = process.ok_or_else(|| anyhow::anyhow!("process {} has ended", args.pid))?;
    printing::print(&process, args.json, listing::write)?;
    Ok(ExitCode::SUCCESS)
}
