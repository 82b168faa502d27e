/* Each rank prints its cgroup and waits until the file argv[1] exists. Rank 0 prints the rank sum. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, sum;
    char line[512];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);

    FILE *cgroups = fopen("/proc/self/cgroup", "r");
    while (fgets(line, sizeof line, cgroups)) {
        if (strstr(line, "/hansa-")) {
            printf("rank in %s", line);
            break;
        }
    }
    fflush(stdout);

    while (access(argv[1], F_OK) != 0)
        usleep(100000);
    MPI_Reduce(&rank, &sum, 1, MPI_INT, MPI_SUM, 0, MPI_COMM_WORLD);
    if (rank == 0)
        printf("sum %d\n", sum);
    return MPI_Finalize();
}
