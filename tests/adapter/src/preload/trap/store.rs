//! Decodes the x86-64 store that faulted, and takes its bytes from the saved registers.

use std::arch::x86_64::__cpuid_count;
use std::sync::LazyLock;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic::*, OpKind, Register};
use libc::{REG_RIP, ucontext_t};

pub const WIDEST: usize = 64;

/// A part of the `XSAVE` area: its bit in the header, and its offset.
#[derive(Clone, Copy)]
struct Part(u32, usize);

const XMM: Part = Part(1, 160);
/// Bytes 16 to 31 and 32 to 63 of the first sixteen vector registers, and the whole of the other sixteen.
static WIDE: LazyLock<[Part; 3]> =
    LazyLock::new(|| [2, 6, 7].map(|bit| Part(bit, __cpuid_count(0xd, bit).ebx as usize)));

/// Builds the tables now, so that the handler need not.
pub fn prepare() {
    LazyLock::force(&WIDE);
    _ = Decoder::new(64, &[0x90], DecoderOptions::NONE).decode();
}

/// Moves `context` past its instruction, and returns how many of `bytes` that would have stored.
///
/// # Safety
/// The kernel made `context`, for an instruction that it could fetch.
pub unsafe fn step(
    context: &mut ucontext_t,
    bytes: &mut [u8; WIDEST],
) -> Result<usize, &'static str> {
    let at = context.uc_mcontext.gregs[REG_RIP as usize] as usize;
    let decode = |length| {
        // SAFETY: the next page is looked at only if the instruction reaches into it.
        let code = unsafe { std::slice::from_raw_parts(at as *const u8, length) };
        Some(Decoder::new(64, code, DecoderOptions::NONE).decode())
            .filter(|decoded| !decoded.is_invalid())
    };
    let Some(instruction) = decode(15.min(4096 - at % 4096)).or_else(|| decode(15)) else {
        std::process::abort()
    };
    context.uc_mcontext.gregs[REG_RIP as usize] += instruction.len() as i64;

    let width =
        width(&instruction).ok_or("an access that is not a plain store of 8 bytes or more")?;
    let source = instruction.op1_register();
    let number = |first: Register| (source as usize).checked_sub(first as usize);
    if instruction.op1_kind() == OpKind::Immediate32to64 {
        bytes[..8].copy_from_slice(&instruction.immediate32to64().to_le_bytes());
    } else if let Some(&saved) = number(Register::RAX).and_then(|number| GENERAL.get(number)) {
        let value = context.uc_mcontext.gregs[saved as usize];
        let swapped = instruction.mnemonic() == Movbe;
        bytes[..8].copy_from_slice(&if swapped {
            value.to_be_bytes()
        } else {
            value.to_le_bytes()
        });
    } else if let Some(number) = number(Register::XMM0).filter(|&number| number < 3 * 32) {
        // SAFETY: the caller's promise, and the instruction shows that the CPU has this register.
        unsafe { vector(context, number % 32, &mut bytes[..width]) };
    } else {
        return Err("a store from neither a general nor a vector register");
    }
    Ok(width)
}

/// Where the context has each general register, in the order of their encoding.
const GENERAL: [i32; 16] = {
    use libc::*;
    [
        REG_RAX, REG_RCX, REG_RDX, REG_RBX, REG_RSP, REG_RBP, REG_RSI, REG_RDI, REG_R8, REG_R9,
        REG_R10, REG_R11, REG_R12, REG_R13, REG_R14, REG_R15,
    ]
};

fn width(instruction: &Instruction) -> Option<usize> {
    if instruction.op0_kind() != OpKind::Memory || instruction.op_mask() != Register::None {
        return None;
    }
    let source = instruction.op1_register();
    match instruction.mnemonic() {
        Mov if instruction.op1_kind() == OpKind::Immediate32to64 => Some(8),
        Mov | Movnti | Movbe => (Register::RAX..=Register::R15).contains(&source).then_some(8),
        Movq | Vmovq | Movsd | Vmovsd | Movlps | Vmovlps | Movlpd | Vmovlpd => Some(8),
        Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Movntps | Movntpd | Movntdq => {
            Some(16)
        }
        Vmovaps | Vmovapd | Vmovups | Vmovupd | Vmovdqa | Vmovdqu | Vmovntps | Vmovntpd
        | Vmovntdq | Vmovdqa32 | Vmovdqa64 | Vmovdqu8 | Vmovdqu16 | Vmovdqu32 | Vmovdqu64 => Some(
            16 << (usize::from(source >= Register::YMM0) + usize::from(source >= Register::ZMM0)),
        ),
        _ => None,
    }
}

/// Reads the low `bytes`, which are zero so far, of a vector register.
///
/// # Safety
/// The kernel made `context`, on a CPU that has the register at this width.
unsafe fn vector(context: &ucontext_t, number: usize, bytes: &mut [u8]) {
    let area = context.uc_mcontext.fpregs.cast::<u8>();
    let [middle, high, upper] = *WIDE;
    let pieces: &[(Part, usize)] =
        if number < 16 { &[(XMM, 16), (middle, 16), (high, 32)] } else { &[(upper, 64)] };
    let mut rest = bytes;
    for &(Part(bit, offset), size) in pieces {
        let (piece, more) = rest.split_at_mut(size.min(rest.len()));
        // SAFETY: the area holds each part that its header, at byte 512, says is not all zero.
        unsafe {
            if !piece.is_empty() && area.add(512).cast::<u64>().read() >> bit & 1 != 0 {
                area.add(offset + number % 16 * size)
                    .copy_to_nonoverlapping(piece.as_mut_ptr(), piece.len());
            }
        }
        rest = more;
    }
}
