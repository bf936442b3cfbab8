//! What the BPF program and the recorder exchange. `bpf/records.h` explains the fields.

use bytemuck::{Pod, Zeroable};
use stackloom_cpython::Layout;
use stackloom_model::Gil;
use stackloom_resolve::Registers;

macro_rules! shared_with_bpf {
    ($(pub struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Pod, Zeroable)]
        pub struct $name { $(pub $field: $type),* }

        // SAFETY: `bytemuck::Pod`, which the compiler has checked, promises all that this does.
        unsafe impl aya::Pod for $name {}
    )*};
}

shared_with_bpf! {
    pub struct Head {
        time: u64, pid: u32, tid: u32, body: u16, cpu: u16, kind: u8, detail: u8, gil: u8, untraced: u8,
    }
    pub struct Other { pid: u32, tid: u32, untraced: u32, weight: u32 }
    pub struct UserRegisters { ip: u64, sp: u64, fp: u64, lr: u64 }
    pub struct SwitchBody {
        next: Other, name: [u8; 16], call: i64, arguments: [u64; 2], file_type: u64,
        registers: UserRegisters,
    }
    pub struct WakeBody { target: Other, name: [u8; 16] }
    pub struct Sum { count: u32, blocked: u32, runnable: u32 }
    pub struct LedgerBody {
        left_at: u64, woken_at: u64, since: u64, told_at: u64, is_told: u8, reason: u8, cpu: u16,
        kernel_tid: u32, gil: u64, gil_size: u16, known_reasons: u16, sums: [Sum; 11],
    }
    pub struct SocketBody {
        inode: u64, descriptor: u32, size: u32, call: u16, copied: u16, family: u16, port: u16,
        end: [u8; 8], end_size: u8, is_send: u8, is_accepted: u8, address: [u8; 109],
    }
    pub struct CodeBody {
        key: u64, address: u64, first_line: i32, flags: u32, name_size: u32, name_width: u32,
        file_size: u32, file_width: u32, table_size: u32, unused: u32,
    }
    pub struct TaskName { number: u32, length: u32, text: [u8; 40] }
    pub struct StackHead {
        registers: UserRegisters, thread_state: u64, gil: u64, kernel_frames: u16, python_frames: u16,
        user_mode: u8, python_cut: u8, step: u16, task_name: TaskName,
    }
    pub struct Frame { code: u64, offset: i32, gc: u32, address: u64, entry: u64 }
    pub struct Control { features: u32, stack_interval: u32 }
    pub struct Probe { enabled: u16, stack: u16, size: u16, relative_fields: u16, dynamic_fields: [u16; 12] }
    pub struct ProcessEntry { image: u64, mm: u64, awaits_exec: u64, gil: u64, gil_size: u64 }
    pub struct Image { pid: u64, image: u64 }
    pub struct InterpreterEntry { runtime: u64, layout: Layout }
}

pub mod leaving {
    pub const BLOCKED: u8 = 0;
    pub const RUNNABLE: u8 = 1;
}

pub mod path_form {
    pub const AS_GIVEN: u8 = 0;
    pub const LEAF_FIRST: u8 = 1;
}

pub mod stack_kind {
    pub const NO_STACK: u8 = 0;
    pub const WHOLE_STACK: u8 = 1;
}

pub mod feature {
    pub const SWITCHES: u32 = 1 << 0;
    pub const WAKES: u32 = 1 << 1;
    pub const SWITCH_STACKS: u32 = 1 << 2;
    pub const WAKE_STACKS: u32 = 1 << 3;
    pub const PROCESS_STACKS: u32 = 1 << 4;
    pub const THREAD_STACKS: u32 = 1 << 5;
    pub const REQUESTS: u32 = 1 << 6;
    pub const SUMS: u32 = 1 << 14;
    pub const LATE_STACKS: u32 = 1 << 15;
}

pub struct Record<'a> {
    pub head: &'a Head,
    pub body: Body<'a>,
    pub stack: Option<CopiedStack<'a>>,
}

pub enum Body<'a> {
    Sample { probe: u64 },
    Switch(&'a SwitchBody),
    Wake(&'a WakeBody),
    Fork(&'a Other),
    Exec { command: &'a [u8] },
    Exit { code: i32 },
    Tracepoint { probe: u64, payload: &'a [u8] },
    Code(&'a CodeBody, &'a [u8]),
    Present { swapchain: u64 },
    Socket(&'a SocketBody, &'a [u8]),
    File(&'a [u8]),
    Job(&'a [u8]),
    Ledger(&'a LedgerBody),
    LateStack,
}

pub struct CopiedStack<'a> {
    pub head: &'a StackHead,
    pub kernel: &'a [u64],
    pub python: &'a [Frame],
    pub user: &'a [u8],
}

impl From<UserRegisters> for Registers {
    fn from(UserRegisters { ip, sp, fp, lr }: UserRegisters) -> Self {
        Self { ip, sp, fp: Some(fp), lr }
    }
}

impl Head {
    pub fn gil(&self) -> Gil {
        match self.gil {
            1 => Gil::Held,
            2 => Gil::Released,
            _ => Gil::Unknown,
        }
    }
}

impl<'a> Record<'a> {
    pub fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let head: &Head = take(&mut bytes)?;
        let mut body = bytes.split_off(..head.body as usize)?;
        let unpadded = |body: &'a [u8]| body.get(..body.len().checked_sub(head.detail.into())?);
        let body = match head.kind {
            1 => Body::Sample { probe: *take(&mut body)? },
            2 => Body::Switch(take(&mut body)?),
            3 => Body::Wake(take(&mut body)?),
            4 => Body::Fork(take(&mut body)?),
            5 => Body::Exec { command: unpadded(body)? },
            6 => Body::Exit { code: *take::<i64>(&mut body)? as i32 },
            7 => Body::Tracepoint { payload: unpadded(body)?, probe: *take(&mut body)? },
            8 => Body::Code(take(&mut body)?, body),
            9 => Body::Present { swapchain: *take(&mut body)? },
            10 => {
                let socket: &SocketBody = take(&mut body)?;
                Body::Socket(socket, body.get(..socket.copied.into())?)
            }
            11 => Body::File(body),
            12 => Body::Job(body),
            13 => Body::Ledger(take(&mut body)?),
            14 => Body::LateStack,
            _ => return None,
        };
        Some(Self { head, body, stack: CopiedStack::parse(bytes) })
    }
}

impl<'a> CopiedStack<'a> {
    fn parse(mut bytes: &'a [u8]) -> Option<Self> {
        let head: &StackHead = take(&mut bytes)?;
        let kernel = take_many(&mut bytes, head.kernel_frames.into())?;
        let python = take_many(&mut bytes, head.python_frames.into())?;
        Some(Self { head, kernel, python, user: bytes })
    }
}

fn take<'a, T: Pod>(bytes: &mut &'a [u8]) -> Option<&'a T> {
    take_many(bytes, 1)?.first()
}

fn take_many<'a, T: Pod>(bytes: &mut &'a [u8], count: usize) -> Option<&'a [T]> {
    bytemuck::try_cast_slice(bytes.split_off(..count * size_of::<T>())?).ok()
}

/// A C string in a fixed array.
pub fn text(bytes: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
}
