//! Plans as text, for snapshots and profiles.

use std::fmt::{self, Display, Formatter};

use crate::kernel::{Access, Instr, Kernel, StoreKind};
use crate::layout::Axis;
use crate::plan::{Action, Matmul, Place, Plan, Region, SCALAR_SLOT_BYTES};

/// Each step with its addresses, and each kernel's body. Debug and release builds print alike.
impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for step in self.steps.iter().filter(|step| !step.action.is_poison()) {
            let places: Vec<String> = step.clone().places_mut().map(|p| p.to_string()).collect();
            writeln!(f, "{} @ {}", step.action, places.join(" "))?;
            if let Action::Kernel { kernel, .. } | Action::Twins { kernel, .. } = &step.action {
                write!(f, "{kernel}")?;
            }
        }
        writeln!(f, "arena: {} bytes", self.arenas.iter().sum::<usize>())
    }
}

/// One line without addresses, so that equal work prints alike.
impl Display for Action {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Action::Kernel { kernel, .. } => summarize(kernel, f),
            Action::Twins { kernel, places } => {
                write!(f, "{} of ", places.len())?;
                summarize(kernel, f)
            }
            Action::Matmul(matmul) => matmul.fmt(f),
            Action::Abreast(actions) => f.write_str(
                &Vec::from_iter(actions.iter().map(Action::to_string)).join(", beside "),
            ),
            Action::FusedMatmul(fused) => {
                write!(f, "{}", fused.matmul)?;
                for (number, epilogue) in fused.epilogues.iter().enumerate() {
                    f.write_str(if number == 0 { ", into " } else { ", and " })?;
                    summarize(&epilogue.kernel, f)?;
                }
                Ok(())
            }
            Action::FusedLoss(fused) => {
                let gradient = if fused.keeps_gradient() { " and gradient" } else { "" };
                write!(f, "{}, into loss{gradient}", fused.matmul)
            }
            Action::Narrow(narrowing) if narrowing.scaling.is_none() => {
                write!(f, "turn {}x{} bytes", narrowing.lines, narrowing.length)
            }
            Action::Narrow(narrowing) => {
                write!(
                    f,
                    "narrow {}x{} to {:?}",
                    narrowing.lines, narrowing.length, narrowing.format
                )
            }
            Action::Library(call) => call.op.fmt(f),
            Action::Copy { bytes, .. } => write!(f, "copy {bytes} bytes"),
            Action::Fill { bytes, byte, .. } => write!(f, "fill {bytes} bytes with {byte}"),
        }
    }
}

fn summarize(kernel: &Kernel, f: &mut Formatter<'_>) -> fmt::Result {
    write!(f, "kernel {}x{}, {} instructions ->", kernel.rows, kernel.cols, kernel.body.len())?;
    for store in &kernel.stores {
        write!(f, " {}{}", kernel.operands[store.operand].dtype, suffix(store.kind))?;
    }
    Ok(())
}

fn suffix(kind: StoreKind) -> &'static str {
    match kind {
        StoreKind::Element => "",
        StoreKind::Row => "/row",
        StoreKind::ColumnSum => "/column",
        StoreKind::Largest => "/largest",
        StoreKind::Codes(_) => "/codes",
    }
}

impl Matmul {
    /// What the factors are stored as.
    pub fn factor_type(&self) -> String {
        match self.narrow_formats() {
            Some([a, b]) => format!("{a:?}/{b:?}"),
            None => self.input_dtype.to_string(),
        }
    }
}

impl Display for Matmul {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Matmul { batch, m, n, k, a, b, output, .. } = self;
        let [ta, tb] = [a, b].map(|matrix| if matrix.transposed { "ᵀ" } else { "" });
        write!(f, "matmul {batch} of {} {m}x{k}{ta} * {k}x{n}{tb}", self.factor_type())?;
        f.write_str(if self.bias.is_some() { " + bias" } else { "" })?;
        f.write_str(if self.addend.is_some() { " + addend" } else { "" })?;
        write!(f, " -> {}, pitches {} {} {}", self.output_dtype, a.pitch, b.pitch, output.pitch)
    }
}

impl Display for Place {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self.region {
            Region::Scalars => return write!(f, "slot{}", self.offset / SCALAR_SLOT_BYTES),
            Region::Input(input) => write!(f, "in{input}")?,
            Region::Output(output) => write!(f, "out{output}")?,
            Region::Guesses => f.write_str("guesses")?,
            Region::Host => f.write_str("host")?,
            Region::Arena(arena) => write!(f, "arena{arena}")?,
        }
        if self.offset == 0 { Ok(()) } else { write!(f, "+{}", self.offset) }
    }
}

/// The body and the stores, indented, one to a line. `#i` is an operand.
impl Display for Kernel {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let operand =
            |i: usize| format!("#{i} {} {}", self.operands[i].dtype, self.operands[i].access);
        let lower = |name: &dyn fmt::Debug| format!("{name:?}").to_lowercase();
        for (value, (_, instr)) in self.body.iter().enumerate() {
            let text = match instr {
                Instr::Const(literal) => literal.to_string(),
                Instr::Index { offset, access } => format!("index {offset} + {access}"),
                Instr::Load(i) => format!("load {}", operand(*i)),
                Instr::Gather { operand: i, stride, .. } => {
                    format!("gather {} + {stride} *", operand(*i))
                }
                Instr::CheckIndex { limit, .. } => format!("check below {limit}"),
                Instr::Unary(op, _) => lower(op),
                Instr::Binary(op, ..) => lower(op),
                Instr::Select(..) => "select".into(),
                Instr::Convert(_, dtype) => format!("to {dtype}"),
                Instr::Random { .. } => "random".into(),
                Instr::Reduce(op, _) => format!("row {}", lower(op)),
            };
            write!(f, "  v{value} = {text}")?;
            instr.args().try_for_each(|arg| write!(f, " v{arg}"))?;
            writeln!(f)?;
        }
        for store in &self.stores {
            writeln!(
                f,
                "  store{} {} = v{}",
                suffix(store.kind),
                operand(store.operand),
                store.value
            )?;
        }
        Ok(())
    }
}

/// `[rows; columns]`, each axis as `size:stride`.
impl Display for Access {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let list = |axes: &[Axis]| {
            axes.iter()
                .map(|axis| format!("{}:{}", axis.size, axis.stride))
                .collect::<Vec<_>>()
                .join(" ")
        };
        write!(f, "[{}; {}]", list(&self.rows), list(&self.cols))
    }
}
