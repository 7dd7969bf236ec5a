//! Attention in f16 on cooperative matrices: see `sweep.wgsl`.

use rushlight_ir::DType;
use rushlight_ir::library::{AttentionProblem, Call, Role};
use rushlight_ir::plan::Place;

use super::pass::{Pass, Side};
use crate::capabilities::Capabilities;
use crate::shaders::cooperative::{OCTET, SPEED, Workgroup, has_octets};
use crate::shaders::job::Job;
use crate::shaders::template::Template;

const TILE: usize = 64;
const SPAN: usize = 32;
const TEAMS: usize = 4;
/// A larger head's own rows and sums would not fit a team's registers.
const LARGEST_HEAD: usize = 128;
/// The workgroup's memory beside its factors and sums, for every 128 threads.
const SPARE_BYTES: usize = 512 + 16;

pub(super) struct Sweep {
    problem: AttentionProblem,
    workgroup: Workgroup,
}

impl Sweep {
    pub fn choose(problem: AttentionProblem, call: &Call, device: &Capabilities) -> Option<Sweep> {
        let workgroup = Workgroup {
            matrices: device.matrices?,
            teams: TEAMS,
            halves: TILE * (problem.head_size.next_multiple_of(SPAN) + SPAN + 2 * OCTET),
            floats: TILE * (SPAN + 4),
        };
        let is_aligned = |role: &Role| {
            let of = call.heads(*role);
            has_octets(of.place, &[of.batch_stride, of.head_stride, of.position_stride])
        };
        let fetched = [Role::Queries, Role::Keys, Role::Values, Role::OutputGrad];
        let threads = Workgroup::threads(workgroup.matrices, TEAMS);
        let suits = problem.dtype == DType::F16
            && problem.head_size <= LARGEST_HEAD
            && problem.head_size.is_multiple_of(OCTET)
            && fetched.iter().filter(|&&role| call.optional(role).is_some()).all(is_aligned)
            && workgroup.shared_bytes() + SPARE_BYTES * threads / 128 <= device.shared_bytes;
        suits.then_some(Sweep { problem, workgroup })
    }

    pub fn forward(&self, call: &Call) -> Job {
        let mut pass = self.pass(call, Side::Queries, &[Role::Queries], [Role::Keys, Role::Values]);
        pass.heads("result_1", call, Role::Output, 4);
        pass.totals(call);
        let template = Template::default().set("OWN_TILES", 1).set("RESULTS", "1 ");
        self.job(pass, template, "attention", include_str!("../wgsl/sweep_forward.wgsl"))
    }

    pub fn gradient(&self, call: &Call, side: Side, terms: Place) -> Job {
        let (of_queries, of_keys) = ([Role::Queries, Role::OutputGrad], [Role::Keys, Role::Values]);
        let template = Template::default().set("OWN_TILES", 2);
        if side == Side::Queries {
            let mut pass = self.pass(call, side, &of_queries, of_keys);
            pass.per_query("terms", terms, 2, false);
            pass.heads("result_0", call, Role::QueriesGrad, 4);
            let main = include_str!("../wgsl/sweep_queries.wgsl");
            return self.job(pass, template.set("RESULTS", 1), "attention's query gradient", main);
        }
        let mut pass = self.pass(call, side, &of_keys, of_queries);
        pass.per_query("terms", terms, 2, false);
        pass.heads("result_0", call, Role::KeysGrad, 4);
        pass.heads("result_1", call, Role::ValuesGrad, 4);
        let main = include_str!("../wgsl/sweep_keys.wgsl");
        self.job(pass, template.set("RESULTS", 2), "attention's key gradient", main)
    }

    fn pass(&self, call: &Call, side: Side, own: &[Role], swept: [Role; 2]) -> Pass {
        let mut pass = Pass::new(self.problem, call, side);
        let own = ["own_0", "own_1"].into_iter().zip(own.iter().copied());
        for (name, role) in own.chain(["swept_0", "swept_1"].into_iter().zip(swept)) {
            pass.heads(name, call, role, OCTET);
        }
        pass.ranges(call);
        pass
    }

    fn job(&self, pass: Pass, template: Template, name: &str, main: &'static str) -> Job {
        let (size, head) =
            (self.workgroup.matrices.size, self.problem.head_size.next_multiple_of(SPAN));
        let threads = Workgroup::threads(self.workgroup.matrices, TEAMS);
        let template = template
            .set("HEAD", head)
            .set("DOWN", TILE / TEAMS / size)
            .set("ACROSS", SPAN / size)
            .set("DEPTHS", head / size)
            .set("QUADS", TILE * SPAN / 4 / threads)
            .set("FETCHES", (SPAN * head / OCTET).div_ceil(threads));
        let code = self.workgroup.code()
            + &pass.code(template, [include_str!("../wgsl/sweep.wgsl"), main]);
        // A span has at most four products, and staging takes about as long as they do.
        let spans = pass.spans(SPAN);
        let work = ((spans + 1) * 16 * TILE * SPAN * head) as u64 / SPEED;
        pass.job(&format!("{name} on tensor cores"), code, TILE, work, 2 * spans + head)
    }
}
