//! The subcommands. Each module has an `Args`, whose doc comment is its help, and a `run`.

use std::process::ExitCode;

pub use script::set_apart_script_arguments;

macro_rules! commands {
    ($($(#[$attribute:meta])* $variant:ident => $module:ident,)*) => {
        #[derive(clap::Subcommand)]
        pub enum Command {
            $($(#[$attribute])* $variant($module::Args),)*
        }

        impl Command {
            pub fn run(self) -> anyhow::Result<ExitCode> {
                match self {
                    $($(#[$attribute])* Self::$variant(args) => $module::run(args),)*
                }
            }
        }
    };
}

#[cfg(target_os = "linux")]
mod cancel;
mod compare;
mod completions;
mod diff;
#[cfg(target_os = "linux")]
mod disable;
mod doctor;
mod dump;
#[cfg(target_os = "linux")]
mod enable;
mod events;
mod export;
mod info;
#[cfg(target_os = "linux")]
mod mark;
#[cfg(target_os = "linux")]
mod preload;
#[cfg(target_os = "linux")]
mod present_functions;
mod profiles;
mod record;
#[cfg(target_os = "linux")]
mod recorder;
mod report;
#[cfg(all(windows, target_arch = "x86_64"))]
mod resumer;
mod script;
mod shapes;
#[cfg(target_os = "linux")]
mod snapshot;
#[cfg(target_os = "linux")]
mod start;
#[cfg(target_os = "linux")]
mod status;
#[cfg(target_os = "linux")]
mod stop;
mod top;
mod view;
mod why;

commands! {
    Record => record,
    Info => info,
    Events => events,
    Report => report,
    Why => why,
    Diff => diff,
    Compare => compare,
    Script => script,
    Export => export,
    View => view,
    Top => top,
    #[cfg(target_os = "linux")]
    Start => start,
    #[cfg(target_os = "linux")]
    Status => status,
    #[cfg(target_os = "linux")]
    Enable => enable,
    #[cfg(target_os = "linux")]
    Disable => disable,
    #[cfg(target_os = "linux")]
    Mark => mark,
    #[cfg(target_os = "linux")]
    Snapshot => snapshot,
    #[cfg(target_os = "linux")]
    Stop => stop,
    #[cfg(target_os = "linux")]
    Cancel => cancel,
    #[cfg(target_os = "linux")]
    Preload => preload,
    Dump => dump,
    Profiles => profiles,
    Doctor => doctor,
    #[cfg(target_os = "linux")]
    Recorder => recorder,
    #[cfg(target_os = "linux")]
    PresentFunctions => present_functions,
    #[cfg(all(windows, target_arch = "x86_64"))]
    Resumer => resumer,
    Shapes => shapes,
    Completions => completions,
}
